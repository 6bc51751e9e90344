"""Latency, throughput, time by step, and modality ablation."""
