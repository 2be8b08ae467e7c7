"""The likelihood of independent rows: arrays in, arrays out."""
