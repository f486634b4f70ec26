SAMPLES: list[object] = []
