"""What each `general.architecture` stands for. A module here covers related ones."""

from paddle_moe.checkpoint.gguf.architectures import deepseek, delta_net, gemma, llama_like, mamba
from paddle_moe.checkpoint.gguf.header import Header
from paddle_moe.checkpoint.gguf.layout import Architecture
from paddle_moe.checkpoint.gguf.model_config import ARCHITECTURE_KEY, Model, Values, read_decoder
from paddle_moe.config import Config

ARCHITECTURES: dict[str, Architecture] = {
    name: architecture
    for module in (deepseek, delta_net, gemma, llama_like, mamba)
    for name, architecture in module.ARCHITECTURES.items()
}


def read_architecture(metadata: Config) -> str:
    metadata.require("general.type", "model")
    return metadata.choice(ARCHITECTURE_KEY, sorted(ARCHITECTURES))


def model_config(header: Header) -> Values:
    architecture = read_architecture(header.metadata)
    model = Model(header, architecture)
    values = read_decoder(model) | ARCHITECTURES[architecture].read_config(model)
    model.refuse_unread_keys()
    return values
