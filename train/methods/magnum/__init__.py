"""MAGNUM: prompted encoders, a graph compressor per modality, and gated fusion."""
