from tensorboard import plugin_util

from kleash.monitor.curves import Curves
from support.runs import curves


def test_a_models_text_stays_text_in_tensorboard(tmp_path):
    hostile = "<img src=x>\r![a](http://localhost/a.png)\n```\n\n# **big** [link](b)"
    Curves(tmp_path / "tensorboard").text(1, "samples", hostile)
    [(_, stored)] = curves(tmp_path)["samples"]
    page = plugin_util.markdown_to_safe_html(stored)
    assert page.startswith("<pre><code>&lt;img")
    assert page.count("<") == 4


def test_reopening_keeps_each_earlier_step_once_even_after_a_torn_write(tmp_path):
    first = Curves(tmp_path / "tensorboard")
    for step in (1, 2, 3):
        first.scalars(step, {"a/b": step})
    [file] = (tmp_path / "tensorboard").iterdir()
    file.with_name(file.name + "2").write_bytes(file.read_bytes()[:-5])
    Curves(tmp_path / "tensorboard", keep_through=2).scalars(3, {"a/b": 30})
    assert curves(tmp_path)["a/b"] == [(1, 1), (2, 2), (3, 30)]
