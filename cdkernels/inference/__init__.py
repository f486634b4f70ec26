"""Internal. Opens trained models, and embeds, searches, scores and exports with them."""
