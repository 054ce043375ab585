"""A trained model against its deployed form; docs/deployed.md has the method."""
