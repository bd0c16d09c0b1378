"""The checks of `fl5g-agent doctor`. None of them changes anything."""
