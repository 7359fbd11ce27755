"""The types shared by the gateway and the engine. They import no other Dragoman package."""
