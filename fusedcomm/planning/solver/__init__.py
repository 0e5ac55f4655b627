"""The search: candidate plans, and changes that improve them."""
