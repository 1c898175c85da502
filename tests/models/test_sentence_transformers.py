"""sentence-transformers chooses the device by itself."""

from support import assert_matches, run_script

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A chip multiplies matrices.", "Hello", "It is fed by its host, a batch at a time."]


def test_encoding():
    from sentence_transformers import SentenceTransformer

    ours, theirs = SentenceTransformer(NAME), SentenceTransformer(NAME, device="cpu")
    assert (ours.device.type, theirs.device.type) == ("tpu", "cpu")
    assert_matches(*(model.encode(TEXTS, convert_to_tensor=True) for model in (ours, theirs)))


def test_the_order_of_the_imports_does_not_matter():
    source = "print(sentence_transformers.util.get_device_name())"
    imports = "sentence_transformers, torch_tpu"
    assert run_script(source, imports=imports, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout == "tpu:0\n"
