"""The record of the ranks' calls: its format, their pairing, and their replay."""
