package mobilize.chat;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import mobilize.android.Backend;
import mobilize.android.Model;
import mobilize.android.ModelInfo;

/** All that the screen shows, at one moment. It never changes. */
final class State {
    static final int NO_PERCENT = -1;

    enum Phase {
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

    enum Notice {
        NONE,
        NO_BUNDLE,
        LOW_RAM,
        /** The process ended during the last loads, so loading again without asking could crash in a loop. */
        LOAD_INTERRUPTED,
        LOAD_FAILED,
        PICK_FAILED,
        GPU_FAILED,
        CHAT_UNREAD,
        CHAT_UNSAVED;

        /** Whether loading waits for {@link ChatController#goOn}. */
        boolean isWarning() {
            return this == LOW_RAM || this == LOAD_INTERRUPTED;
        }
    }

    final Phase phase;
    /** The progress of a copy or of a check. */
    final int percent;
    /** These two are null while no model is loaded. */
    final ModelInfo model;
    final Backend backend;
    final String name;
    final List<Turn> turns;
    final Notice notice;
    /** The cause behind the notice, or empty. */
    final String detail;

    State(Phase phase, int percent, Model model, String name, List<Turn> turns, Notice notice, String detail) {
        this.phase = phase;
        this.percent = percent;
        this.model = model == null ? null : model.info;
        this.backend = model == null ? null : model.backend;
        this.name = name;
        this.turns = Collections.unmodifiableList(new ArrayList<>(turns));
        this.notice = notice;
        this.detail = detail;
    }

    /** The tokens that the chat took when it was last measured. */
    int contextTokens() {
        for (int i = turns.size() - 1; i >= 0; i--) {
            if (turns.get(i).stats.contextTokens > 0) {
                return turns.get(i).stats.contextTokens;
            }
        }
        return 0;
    }
}
