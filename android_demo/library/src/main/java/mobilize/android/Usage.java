package mobilize.android;

/** How a reply ended, and what it took. If tools were run, it covers all the model's messages since the user's. */
public final class Usage {
    public enum Ending {
        COMPLETE,
        /** At one of the stop texts. */
        STOP,
        MAX_TOKENS,
        CONTEXT_FULL,
        CANCELLED
    }

    public final Ending ending;
    /** All that the model had read when the reply began, and how much of that was in its cache already. */
    public final int promptTokens;
    public final int reusedTokens;
    /** With the thought and the stop token. */
    public final int replyTokens;
    public final int thoughtTokens;
    /** Those of {@link #replyTokens} that were written in {@link #decodeSeconds}, after the first chunk. */
    public final int decodedTokens;
    /** How many messages {@link ChatOptions#dropOldest} removed. */
    public final int droppedMessages;
    /** What the chat took at the end. */
    public final int contextTokens;
    /** 0 if the reply is empty. */
    public final double firstTokenSeconds;
    public final double decodeSeconds;

    public Usage(
            Ending ending, int promptTokens, int reusedTokens, int replyTokens, int thoughtTokens, int decodedTokens,
            int droppedMessages, int contextTokens, double firstTokenSeconds, double decodeSeconds) {
        this.ending = ending;
        this.promptTokens = promptTokens;
        this.reusedTokens = reusedTokens;
        this.replyTokens = replyTokens;
        this.thoughtTokens = thoughtTokens;
        this.decodedTokens = decodedTokens;
        this.droppedMessages = droppedMessages;
        this.contextTokens = contextTokens;
        this.firstTokenSeconds = firstTokenSeconds;
        this.decodeSeconds = decodeSeconds;
    }

    Usage followedBy(Usage next) {
        return new Usage(
                next.ending, promptTokens, reusedTokens, replyTokens + next.replyTokens,
                thoughtTokens + next.thoughtTokens, decodedTokens + next.decodedTokens,
                droppedMessages + next.droppedMessages, next.contextTokens, firstTokenSeconds,
                decodeSeconds + next.decodeSeconds);
    }

    Usage cancelled() {
        return followedBy(new Usage(Ending.CANCELLED, 0, 0, 0, 0, 0, 0, contextTokens, 0, 0));
    }
}
