"""The web page, which gives people the same services that agents use."""
