"""IBM's Granite 4: Granite 3 with Mamba-2 in most layers, and a shared MLP beside any experts."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, Mamba2Spec
from paddle_moe.models import granitemoe
from paddle_moe.models._common import (
    conv_taps,
    head_counts,
    layer_count,
    read_mlp,
    recurrent_layers,
    state_size,
    time_step_limits,
)


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        shared_intermediate_size=1024, mamba_n_heads=128, mamba_n_groups=1
    )
    shared = read_mlp(config, "shared_intermediate_size")
    if config.count("num_local_experts", 8, minimum=0):
        moe = replace(granitemoe.read_moe(config), shared_expert=shared)
        spec, module = granitemoe.granite_decoder(config, moe), "mlp.shared_experts"
    else:
        spec, module = granitemoe.granite_decoder(config, shared), "mlp"
    if config.choice("position_embedding_type", ("rope", "nope"), "nope") == "nope":
        spec = spec.with_mixers(rope=None)
    if layers := recurrent_layers(config, range(layer_count(config))):
        spec = spec.with_layers(layers, mixer=_read_mamba(config))
    renames = {
        "shared_mlp.input_linear": f"{module}.gate_up_proj",
        "shared_mlp.output_linear": f"{module}.down_proj",
    }
    return replace(spec, renames=renames | spec.renames)


def _read_mamba(config: Config) -> Mamba2Spec:
    config.require("hidden_act", "silu", "swish")
    config.require("normalization_function", "rmsnorm")
    heads, groups = head_counts(config, "mamba_n_heads", "mamba_n_groups")
    head_dim, rest = divmod(config.count("mamba_expand", 2) * config.count("hidden_size"), heads)
    if rest:
        raise config.refuse("mamba_n_heads", "must divide mamba_expand * hidden_size")
    config.require("mamba_d_head", "auto", head_dim)
    return Mamba2Spec(
        heads,
        groups,
        key_dim=state_size(config, "mamba_d_state", 256),
        value_dim=head_dim,
        conv_taps=conv_taps(config, "mamba_d_conv"),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias"),
        dt_limits=time_step_limits(config),
    )
