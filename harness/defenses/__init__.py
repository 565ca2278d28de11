"""The interface that defenses are written against: traits, option types and `InputDefense`."""
