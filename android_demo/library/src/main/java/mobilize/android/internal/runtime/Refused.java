package mobilize.android.internal.runtime;

import mobilize.android.MobilizeException;

/** An error of LiteRT-LM's. The model is still loaded. */
public final class Refused extends MobilizeException {
    private static final long serialVersionUID = 1;

    /** The runtime's own words. */
    public final String reason;

    Refused(String action, String reason) {
        super(Kind.RUNTIME, "LiteRT-LM can't " + action + ": " + plain(reason));
        this.reason = reason;
    }

    /** The reason without the places in the runtime's source that it passed through. */
    private static String plain(String reason) {
        String plain = reason.replaceAll("[A-Z_]+: (?=ERROR: )|(└ )?ERROR: \\[[^\\]]*\\]|└", "");
        return plain.trim().isEmpty() ? "its reason is in the system log." : plain.replaceAll("\\s+", " ").trim();
    }
}
