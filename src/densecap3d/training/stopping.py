"""The callback that lets a signal end a command at once, with a status that says so."""

from lightning.pytorch import Callback, LightningModule, Trainer

from densecap3d.structures.signals import Stopped, stop_at_once


class Stopping(Callback):
    """Replaces Lightning's handler of SIGTERM, which exits with status 0, or in `predict` does nothing.

    Lightning sets its handler just before these hooks. In training, `Saving` then sets its own.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stop_at_once()

    on_sanity_check_start = on_test_start = on_predict_start = on_train_start

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            stop_at_once()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # The processes that this one started would wait for it.
        if isinstance(exception, Stopped) and trainer.strategy.launcher and trainer.local_rank == 0:
            trainer.strategy.launcher.kill(exception.signal)
