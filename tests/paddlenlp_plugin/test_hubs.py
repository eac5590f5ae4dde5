"""Each lookup runs in a process of its own, as the hubs' clients read their settings at import."""

import json
import shutil

from tests.paddlenlp_plugin.saved_models import with_tokenizer
from tests.support import hubs, tiny_models
from tests.support.processes import python

LOOK_UP = """
    import json, sys
    from paddle_moe.checkpoint.locate import locate

    def look_up(name):
        if name == "hide PaddleNLP":
            sys.modules["paddlenlp"] = None
            return name
        try:
            folder = locate(name)
        except ValueError as error:
            return str(error)
        return [str(folder), sorted(path.name for path in folder.iterdir() if path.is_file())]

    print(json.dumps([look_up(name) for name in sys.argv[1:]]))
"""


def look_up(environment, *names):
    return json.loads(python(LOOK_UP, *names, env=environment).stdout.splitlines()[-1])


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_caches_and_hubs_are_tried_in_order(tmp_path):
    paddles, hugging_faces = tmp_path / "a", tiny_models.write("llama", tmp_path / "b", shards=2)
    with_tokenizer(paddles)
    unknown = tiny_models.write("llama", tmp_path / "c", config={"model_type": "mamba"})
    no_weights = tiny_models.write("llama", tmp_path / "d")
    (no_weights / "model.safetensors").rename(no_weights / "model.onnx")
    cache = tmp_path / "paddlenlp/models/acme"
    shutil.copytree(paddles, cache / "cached")
    on_hugging_face = {
        "acme/cached": hugging_faces,
        "acme/both": hugging_faces,
        "acme/pickled": paddles,
        "acme/onnx": no_weights,
        "acme/unknown": unknown,
    }
    on_paddlenlp = dict.fromkeys(["acme/both", "acme/onnx", "acme/only"], paddles)
    with hubs.serve(tmp_path, hugging_face=on_hugging_face, paddlenlp=on_paddlenlp) as (
        environment,
        fetched,
    ):
        wanted = ["cached", "both", "pickled", "onnx", "only", "unknown", "absent"]
        *found, refused, absent = look_up(environment, *(f"acme/{name}" for name in wanted))
        cached, both, pickled, onnx, only = found
        assert cached[0] == str(cache / "cached")
        assert "hugging_face" in both[0] and both[1] == names(hugging_faces)
        assert "hugging_face" in pickled[0] and pickled[1] == names(paddles)
        assert onnx == [str(cache / "onnx"), names(paddles)]
        assert only == [str(cache / "only"), names(paddles)]
        assert "'mamba' is not supported" in refused
        assert not {"model.safetensors", "model.onnx"} & set(fetched)
        for place in ("not a folder", str(cache / "absent"), "Hugging Face (", "PaddleNLP's hub ("):
            assert place in absent

        fetched.clear()
        _, *again = look_up(environment, "hide PaddleNLP", "acme/both", "acme/only")
        assert again == [both, only] and not fetched
        assert "PaddleNLP is not installed" in look_up(environment, "hide PaddleNLP", "acme/x")[1]


def test_the_predictor_gets_every_eos_id_of_a_model_on_hugging_face(tmp_path):
    folder = tiny_models.write("llama", tmp_path / "a")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    script = """
        import paddle_moe
        from paddlenlp.generation import GenerationConfig

        paddle_moe.paddlenlp.enable()
        print(GenerationConfig.from_pretrained("acme/chat").eos_token_id)
    """
    with hubs.serve(tmp_path, hugging_face={"acme/chat": folder}) as (environment, _):
        assert python(script, env=environment).stdout.splitlines()[-1] == "[2, 7]"
