package mobilize.android;

/** How far a load or a download has come. */
public final class Progress {
    public enum Stage {
        /** The phone is offline, or on a metered network that may not be used. */
        WAITING_FOR_NETWORK,
        DOWNLOADING,
        /** The packs are being joined. */
        COPYING,
        /** The file is being compared with its hash. */
        CHECKING,
        LOADING
    }

    public final Stage stage;
    public final long doneBytes;
    /** 0 if the stage has no measure, and {@link #percent} is then -1. */
    public final long totalBytes;
    public final int percent;

    public Progress(Stage stage, long doneBytes, long totalBytes) {
        this.stage = stage;
        this.doneBytes = doneBytes;
        this.totalBytes = totalBytes;
        percent = totalBytes == 0 ? -1 : (int) Math.min(100, 100 * doneBytes / totalBytes);
    }
}
