"""The one write path, and the checked operations that go through it."""
