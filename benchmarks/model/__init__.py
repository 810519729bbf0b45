"""The user's model and its step, as `check`, `profile` and `bench --from-model` all take them."""
