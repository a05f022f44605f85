"""The JSON that crosses `/v1`. Readers ignore unknown fields, so releases can add some."""
