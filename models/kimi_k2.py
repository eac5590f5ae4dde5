"""Kimi-K2: DeepSeek-V3 under another name."""

from paddle_moe.models import deepseek_v3

describe = deepseek_v3.describe
