"""The model zoo. A family is a module named after its `model_type`, with one function:

describe(config: Config) -> DecoderSpec
"""
