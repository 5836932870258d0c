"""Which prediction answers for which box, and what its errors cost."""
