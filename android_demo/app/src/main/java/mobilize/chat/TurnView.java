package mobilize.chat;

import android.content.ClipData;
import android.content.ClipboardManager;
import android.content.Context;
import android.os.Build;
import android.text.TextUtils;
import android.view.View;
import android.widget.LinearLayout;
import android.widget.TextView;
import android.widget.Toast;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;

/** One turn: the user's message, then the folded thought, the tool calls, the answer and its figures. */
final class TurnView extends LinearLayout implements View.OnClickListener {
    private Turn turn;
    private boolean unfolded;

    TurnView(Context context) {
        super(context);
        setOrientation(VERTICAL);
        inflate(context, R.layout.turn, this);
        findViewById(R.id.fold).setOnClickListener(this);
        findViewById(R.id.copy).setOnClickListener(this);
        findViewById(R.id.report).setOnClickListener(view -> Report.ask(context, turn));
    }

    void show(Turn next) {
        if (next == turn) {
            return;
        }
        boolean running = next.status == Turn.Status.RUNNING;
        boolean justEnded = !running && turn != null && turn.status == Turn.Status.RUNNING;
        turn = next;
        String answer = turn.answer();
        Views.showText(text(R.id.message), turn.message);
        text(R.id.message).setContentDescription(string(R.string.message_spoken, turn.message));
        showThought();
        Views.showText(text(R.id.calls), calls());
        Views.showText(text(R.id.answer), Markdown.render(answer));
        Views.show(findViewById(R.id.waiting), running && answer.isEmpty());
        Views.showText(text(R.id.problem), problem());
        Views.show(findViewById(R.id.footer), !running);
        Views.show(findViewById(R.id.copy), !answer.isEmpty());
        Views.show(findViewById(R.id.report), Report.isOffered(getContext()) && !turn.steps.isEmpty());
        Views.setText(text(R.id.stats), running ? "" : stats());
        if (justEnded) { // A screen reader says the answer once, and not at every token.
            announceForAccessibility(text(R.id.answer).getText() + "\n" + problem());
        }
    }

    @Override
    public void onClick(View view) {
        if (view.getId() == R.id.fold) {
            unfolded = !unfolded;
            showThought();
            return;
        }
        getContext().getSystemService(ClipboardManager.class).setPrimaryClip(ClipData.newPlainText("", turn.answer()));
        if (Build.VERSION.SDK_INT < 33) { // From Android 13, the system confirms a copy itself.
            Toast.makeText(getContext(), R.string.copied, Toast.LENGTH_SHORT).show();
        }
    }

    private void showThought() {
        String thought = turn.thought();
        boolean thinking = turn.status == Turn.Status.RUNNING && turn.answer().isEmpty();
        TextView fold = text(R.id.fold);
        Views.showText(fold, thought.isEmpty() ? "" : string(thinking ? R.string.thinking : R.string.thought));
        fold.setContentDescription(string(unfolded ? R.string.hide_thought : R.string.show_thought));
        fold.setCompoundDrawablesRelativeWithIntrinsicBounds(
                0, 0, unfolded ? R.drawable.unfolded : R.drawable.folded, 0);
        Views.showText(text(R.id.thought), unfolded ? thought : "");
    }

    private String calls() {
        List<String> lines = new ArrayList<>();
        for (Turn.Call call : turn.calls()) {
            List<String> values = new ArrayList<>();
            for (Iterator<String> keys = call.arguments.keys(); keys.hasNext(); ) {
                values.add(call.arguments.optString(keys.next()));
            }
            lines.add(string(R.string.tool_call, call.name, TextUtils.join(", ", values), call.result));
        }
        return TextUtils.join("\n", lines);
    }

    private String problem() {
        if (turn.status == Turn.Status.FULL) {
            return string(turn.steps.isEmpty() ? R.string.did_not_fit : R.string.cut_short);
        }
        return turn.status == Turn.Status.DONE && turn.answer().isEmpty() ? string(R.string.no_answer) : turn.error;
    }

    private String stats() {
        List<String> parts = new ArrayList<>();
        if (turn.status == Turn.Status.STOPPED) {
            parts.add(string(R.string.stopped));
        }
        if (turn.stats.decodeSeconds > 0) {
            parts.add(string(R.string.speed, turn.stats.decodedTokens / turn.stats.decodeSeconds));
        }
        if (turn.stats.firstTokenSeconds > 0) {
            parts.add(string(R.string.first_token, turn.stats.firstTokenSeconds));
        }
        return TextUtils.join(" · ", parts);
    }

    private TextView text(int id) {
        return findViewById(id);
    }

    private String string(int id, Object... arguments) {
        return getContext().getString(id, arguments);
    }
}
