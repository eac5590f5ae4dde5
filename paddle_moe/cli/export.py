"""The `export` command, which takes the flags of PaddleNLP's export_model.py."""

import sys
from argparse import Namespace

from paddle_moe.checkpoint.locate import locate
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.cli.loading import exit_on_signals, read_text_file
from paddle_moe.cli.predictor_flags import refuse_unsupported
from paddle_moe.decoder.weights import Precision
from paddle_moe.export.calibration import choose_windows
from paddle_moe.export.staging import check_output
from paddle_moe.export.writer import check_source, export_model
from paddle_moe.formats import FOUR_BIT_QUANT_TYPES
from paddle_moe.ops.device import Device
from paddle_moe.text.tokenizer import Tokenizer


def export(arguments: Namespace) -> None:
    refuse_unsupported(arguments)
    check_output(arguments.output_path)
    windows = None
    if arguments.calibration_file:
        if arguments.quant_type not in FOUR_BIT_QUANT_TYPES:
            raise ValueError(
                f"--calibration_file needs --quant_type {' or '.join(FOUR_BIT_QUANT_TYPES)}"
            )
        text = read_text_file(arguments.calibration_file)
        folder = locate(arguments.model_name_or_path, weights=False)
        context = describe(check_source(folder)).max_positions
        windows = choose_windows(text, Tokenizer(folder), arguments.calibration_tokens, context)
    folder = locate(arguments.model_name_or_path, check=check_source)
    exit_on_signals()
    precision = Precision(Device.named("cpu"), arguments.quant_type, arguments.dtype)
    export_model(
        folder,
        arguments.output_path,
        precision,
        windows,
        arguments.progress and sys.stderr.isatty(),
    )
    print(f"Exported to {arguments.output_path}", file=sys.stderr)
