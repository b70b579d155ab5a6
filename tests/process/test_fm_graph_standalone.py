"""fm_graph.py can be copied into a project that has only TensorFlow."""

import re
import shutil

from support.commands import run_python
from support.paths import ROOT


def test_documented_example_trains_without_package_and_keeps_eager_mode():
    shutil.copy(ROOT / "fm_graph.py", ".")
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    examples = re.findall(r"(?s)```python\n(.*?)```", manual)
    [example] = (code for code in examples if "tf.Session" in code)
    block_package = "import sys; sys.modules['fmchurn'] = None\n"  # even if it is installed
    output = run_python(f"{block_package}{example}assert tf.executing_eagerly()", env={})
    step, loss, auc = map(float, output.split())
    assert step == 100 and loss < 0.05 and auc > 0.99
