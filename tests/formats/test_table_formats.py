import csv
import shutil
import string
import subprocess

import pytest

from densecap3d.formats.tables import Figure, Table, to_csv, to_latex, to_markdown

NAMES = [r"=a|b *c* <i> \input{x} & 5% _d_ e_f", "[x]\n\x1b--"]
TABLE = Table(
    "Two rows.",
    {
        "Run": NAMES,
        "C": [Figure(1.234, 0.5), Figure(2.0, seeds=1)],
        "gain": [None, Figure(0.8, None, -1, 2.5)],
    },
)


def test_markdown():
    assert [" ".join(line.split()) for line in to_markdown(TABLE).splitlines()[2:]] == [
        r"| =a\|b \*c\* \<i\> \\input{x} \& 5% \_d\_ e_f | 1.23 ± 0.50 | |",
        r"| \[x\]\\n\\x1b-- | 2.00 (n = 1) | +0.80 [-1.00, 2.50] |",
        "",
        "Two rows.",
    ]


def test_csv():
    assert list(csv.reader(to_csv(TABLE).splitlines())) == [
        ["Run", "C", "C sd", "C seeds", "gain", "gain low", "gain high", "Caption"],
        [f"'{NAMES[0]}", "1.234", "0.5", "", "", "", "", "Two rows."],
        [r"[x]\n\x1b--", "2.0", "", "1", "0.8", "-1", "2.5", "Two rows."],
    ]


def test_latex():
    first, second = to_latex(TABLE).splitlines()[8:10]
    assert first.endswith(r"\texttt{\char92}input\{x\} \& 5\% \_d\_ e\_f & $1.23 \pm 0.50$ &  \\")
    assert second.startswith("{[}x]")
    assert second.endswith(r"-{}- & $2.00$ (n = 1) & $+0.80\ [-1.00, 2.50]$ \\")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_whatever_the_text(tmp_path):
    texts = [*(f"{mark}a" for mark in string.punctuation), "".join(map(chr, range(0x180))), "椅 🪑"]
    tables = to_latex(TABLE) + to_latex(Table(string.punctuation, {string.punctuation: texts}))
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{tables}\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout
