"""`workbench profile`: where the time of an unchanged training script goes."""
