package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.List;
import java.util.regex.Pattern;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.runtime.Engine;

/** The text that a model is fed. */
final class Prompt {
    final String text;
    /** With the start token, which the text doesn't have. */
    final List<Integer> tokens;
    final boolean opensThought;

    Prompt(Engine engine, String rendered) {
        text = Text.withoutStart(rendered, engine.startText);
        tokens = new ArrayList<>(engine.startIds);
        tokens.addAll(engine.tokenize(text));
        opensThought = opensThought(engine, text);
    }

    static boolean opensThought(Engine engine, String text) {
        return engine.bundle.channels.stream().anyMatch(each -> !each.start.isEmpty() && text.endsWith(each.start));
    }

    /** The {@code length} characters before the text's last {@code beforeEnd}. Marks are kept, but not counted. */
    String stretch(int length, int beforeEnd, String mark) {
        String[] pieces = text.split(Pattern.quote(mark), -1);
        return text.substring(place(pieces, length + beforeEnd, mark), place(pieces, beforeEnd, mark));
    }

    private int place(String[] pieces, int shown, String mark) {
        int start = text.length();
        for (int i = pieces.length - 1; i >= 0 && shown > pieces[i].length(); i--) {
            shown -= pieces[i].length();
            start -= pieces[i].length() + mark.length();
        }
        return Math.max(start - shown, 0);
    }
}
