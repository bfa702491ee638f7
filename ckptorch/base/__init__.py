"""What every layer uses: durable writes, paths, processes, units and facts about the host."""
