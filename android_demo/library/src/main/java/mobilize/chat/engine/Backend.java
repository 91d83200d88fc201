package mobilize.chat.engine;

/** What runs the model. */
public enum Backend {
    CPU,
    GPU
}
