"""Sampling completions, natively or with vLLM, and sending the policy's weights to samplers."""
