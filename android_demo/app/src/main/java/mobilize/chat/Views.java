package mobilize.chat;

import android.text.TextUtils;
import android.view.View;
import android.widget.TextView;

/** Updates views only where they differ, so that redrawing during a reply keeps selections and focus. */
final class Views {
    private Views() {}

    static void show(View view, boolean shown) {
        view.setVisibility(shown ? View.VISIBLE : View.GONE);
    }

    static void setText(TextView view, CharSequence text) {
        if (!TextUtils.equals(view.getText(), text)) {
            view.setText(text);
        }
    }

    /** Hides the view if the text is empty. */
    static void showText(TextView view, CharSequence text) {
        setText(view, text);
        show(view, text.length() > 0);
    }
}
