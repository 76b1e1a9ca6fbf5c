"""From `KEY=VALUE` arguments to validated configurations."""
