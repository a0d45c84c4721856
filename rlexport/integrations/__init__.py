"""Policies at work beside other tools: environments, Tune, Ray and TensorBoard."""
