package mobilize.android.internal.runtime;

/** The settings of one reply, as the runtime takes them. A limit of 0 is no limit. */
public final class Decoding {
    /** Null leaves it to the bundle. */
    public Boolean think;
    public int budget;
    public int maxTokens;
    /** LiteRT-LM's number for the kind of constraint, or 0 for none. */
    public int constraintType;
    public String constraint = "";
    /** The tokens that can't be written. Null keeps the bundle's own list. */
    public int[] suppressed;
    public float repetitionPenalty = 1;
    public float presencePenalty;
    public float frequencyPenalty;
}
