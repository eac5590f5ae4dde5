"""Kimi-K2.5: Kimi-K2, nested beside a vision tower."""

from paddle_moe.models import kimi_k2

describe = kimi_k2.describe
