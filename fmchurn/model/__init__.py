"""The trained model: scoring, attribution, serialization and export."""
