"""The run folder: its options, its log, its weights and its checkpoint."""
