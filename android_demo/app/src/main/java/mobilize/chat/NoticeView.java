package mobilize.chat;

import android.content.Context;
import android.text.format.Formatter;
import android.util.AttributeSet;
import android.widget.LinearLayout;
import android.widget.ProgressBar;
import android.widget.TextView;
import mobilize.chat.State.Phase;

/** The card above the input: progress, or a problem and the buttons that solve it. */
public final class NoticeView extends LinearLayout {
    public NoticeView(Context context, AttributeSet attributes) {
        super(context, attributes);
        inflate(context, R.layout.notice, this);
    }

    void show(State state) {
        String activity = activity(state.phase);
        boolean busy = !activity.isEmpty();
        boolean waiting = state.phase == Phase.WAITING;
        boolean full = state.phase == Phase.READY
                && !state.turns.isEmpty()
                && state.turns.get(state.turns.size() - 1).status == Turn.Status.FULL;
        String text = (explain(state) + "\n" + state.detail).trim();
        if (busy) {
            text = activity;
        } else if (full) {
            text = (string(R.string.context_full, state.model.context) + "\n" + text).trim();
        }
        Views.show(this, !text.isEmpty());
        Views.setText((TextView) findViewById(R.id.notice_text), text);

        ProgressBar progress = findViewById(R.id.notice_progress);
        Views.show(progress, busy);
        progress.setIndeterminate(state.percent == State.NO_PERCENT);
        progress.setProgress(state.percent);

        Views.showText((TextView) findViewById(R.id.notice_load),
                waiting ? string(state.notice.isWarning() ? R.string.load_anyway : R.string.try_again) : "");
        Views.show(findViewById(R.id.notice_pick), waiting && getResources().getBoolean(R.bool.offers_picker));
        Views.show(findViewById(R.id.notice_new_chat), full);
    }

    private String activity(Phase phase) {
        switch (phase) {
            case ASSEMBLING:
                return string(R.string.assembling, size(Long.parseLong(string(R.string.setup_bytes))));
            case COPYING:
                return string(R.string.copying);
            case LOADING:
                return string(R.string.loading);
            default:
                return "";
        }
    }

    private String explain(State state) {
        switch (state.notice) {
            case NO_BUNDLE:
                return string(R.string.no_bundle, getContext().getString(R.string.bundle_name));
            case LOW_RAM:
                return string(R.string.low_ram);
            case LOAD_INTERRUPTED:
                return string(R.string.load_interrupted);
            case LOAD_FAILED:
                return string(R.string.load_failed);
            case PICK_FAILED:
                return string(R.string.pick_failed);
            case GPU_FAILED:
                return string(R.string.gpu_failed);
            case CHAT_UNREAD:
                return string(R.string.chat_unread);
            case CHAT_UNSAVED:
                return string(R.string.chat_unsaved);
            default:
                return "";
        }
    }

    private String size(long bytes) {
        return Formatter.formatShortFileSize(getContext(), bytes);
    }

    private String string(int id, Object... arguments) {
        return getContext().getString(id, arguments);
    }
}
