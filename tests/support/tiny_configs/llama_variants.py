"""Families that only rename, fuse or reconfigure the layers of those in llama_like.py."""

from tests.support.nesting import nested_names
from tests.support.tiny_configs import llama_like
from tests.support.tiny_configs.llama_like import DEEPSEEK

CONFIGS = {
    "kimi_k25": {
        "model_type": "kimi_k25",
        "tie_word_embeddings": False,
        "text_config": {
            **DEEPSEEK,
            "model_type": "kimi_k2",
            "attention_bias": False,
            "n_shared_experts": 1,
            "n_group": 1,
            "topk_group": 1,
            "num_nextn_predict_layers": 0,
            "rope_theta": 50000.0,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        },
        "vision_config": {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 8},
        "projection_hidden_size": 64,
    },
}


def tensor_shapes(name, config):
    shapes = llama_like.tensor_shapes("deepseek_v3", config | {"model_type": "deepseek_v3"})
    return nested_names(shapes, "language_model.model.") | {"mm_projector.pre_norm.weight": (64,)}
