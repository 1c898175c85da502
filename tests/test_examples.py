"""The examples run as they stand."""

import pytest
from support import ROOT, run_script


def output_of(name, *arguments):
    source = f"""
        sys.argv[1:] = {list(map(str, arguments))}
        runpy.run_path("{ROOT}/examples/{name}.py", run_name="__main__")
        """
    return run_script(source, imports="runpy, sys").stdout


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
