# A pretrained language model writes the captions: lightning fit --config bica.yaml --config gpt2.yaml
# It is downloaded from Hugging Face once, and stays frozen unless --model.captioner.tune is true.
model:
  init_args:
    captioner:
      class_path: densecap3d.models.pretrained.PretrainedCaptioner
      init_args: {name: distilbert/distilgpt2}
