"""Steps the user's optimizers: at once, deferred, on shards, or by owners."""
