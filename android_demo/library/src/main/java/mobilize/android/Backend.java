package mobilize.android;

/** What runs the model. */
public enum Backend {
    CPU,
    GPU
}
