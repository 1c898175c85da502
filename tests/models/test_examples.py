"""The examples run as they stand."""

import re

import pytest
from support import ROOT, STRICT, run_script


def output_of(name, *arguments, **environment):
    source = f"""
        sys.argv[1:] = {list(map(str, arguments))}
        runpy.run_path("{ROOT}/examples/{name}.py", run_name="__main__")
        """
    return run_script(source, imports="runpy, sys", **environment).stdout


@pytest.mark.full
def test_pretrained_models_match_the_cpu_on_the_tpus_code_path():
    printed = output_of("pretrained", TORCH_TPU_PLATFORM=STRICT)
    assert "TPU v5 lite" in printed
    expected, ours = (list(map(float, x.split())) for x in re.findall(r"losses: (.*)", printed))
    assert ours == pytest.approx(expected, rel=1e-3)
    assert ours[-1] < ours[0]
    expected, ours = re.findall(r"text: (.*)", printed)
    assert ours == expected


@pytest.mark.parametrize("name", ["dlrm", "gcn"])
@pytest.mark.full
def test_sparse_models_learn(name):
    first, *_, last = map(float, re.findall(r"loss (.*)", output_of(name)))
    assert last < first


@pytest.mark.full
def test_classify():
    assert "china.jpg: palace" in output_of("classify")


@pytest.mark.full
def test_generate():
    assert "United States, and the" in output_of("generate", "The President of the United")


@pytest.mark.full
def test_fine_tune_and_resume(tmp_path):
    assert "on tpu:0 to step 2" in output_of("fine_tune", "--output", tmp_path, "--steps", 2)
    assert "on tpu:0 to step 3" in output_of("fine_tune", "--output", tmp_path, "--steps", 3)
