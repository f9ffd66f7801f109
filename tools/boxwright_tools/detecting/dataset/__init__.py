"""`detect --save`: pictures and a model's answers, written as a dataset."""
