"""Where lipreg pays, against baselines that get as many trials as its methods do."""
