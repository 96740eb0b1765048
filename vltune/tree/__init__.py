"""The token tree: packing rows, attention over packs, generation, compilation and CUDA graphs."""
