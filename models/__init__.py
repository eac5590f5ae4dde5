"""The model zoo. A family is a module named after its `model_type`, with one function:

    describe(config: Config) -> DecoderSpec

README.md, beside this file, lists the families and says how to add one.
"""
