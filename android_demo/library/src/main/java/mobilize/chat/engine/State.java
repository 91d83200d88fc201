package mobilize.chat.engine;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;

/** All that the screen shows, at one moment. It never changes. */
public final class State {
    public static final int NO_PERCENT = -1;

    public enum Phase {
        CLOSED,
        /** No model is loaded, and the notice says why. */
        WAITING,
        /** The bundle that came with the app is being made into a file. */
        ASSEMBLING,
        COPYING,
        LOADING,
        READY,
        REPLYING
    }

    public enum Notice {
        NONE,
        NO_BUNDLE,
        LOW_RAM,
        /** The process ended during the last load, so loading again without asking could crash in a loop. */
        LOAD_INTERRUPTED,
        LOAD_FAILED,
        PICK_FAILED,
        GPU_FAILED,
        CHAT_UNREAD,
        CHAT_UNSAVED;

        /** Whether loading waits for {@link ChatController#goOn}. */
        public boolean isWarning() {
            return this == LOW_RAM || this == LOAD_INTERRUPTED;
        }
    }

    public final Phase phase;
    /** The progress of assembling or of a copy. */
    public final int percent;
    /** Null until a bundle is found. */
    public final Model model;
    /** The backend in use, or else the one that the next load tries. */
    public final Backend backend;
    public final List<Turn> turns;
    public final Notice notice;
    /** The cause behind the notice, or empty. */
    public final String detail;

    State(Phase phase, int percent, Model model, Backend backend, List<Turn> turns, Notice notice, String detail) {
        this.phase = phase;
        this.percent = percent;
        this.model = model;
        this.backend = backend;
        this.turns = Collections.unmodifiableList(new ArrayList<>(turns));
        this.notice = notice;
        this.detail = detail;
    }

    /** The tokens that the chat took when it was last measured. */
    public int contextTokens() {
        for (int i = turns.size() - 1; i >= 0; i--) {
            if (turns.get(i).stats.contextTokens > 0) {
                return turns.get(i).stats.contextTokens;
            }
        }
        return 0;
    }
}
