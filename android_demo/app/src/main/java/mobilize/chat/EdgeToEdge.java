package mobilize.chat;

import android.annotation.TargetApi;
import android.graphics.Insets;
import android.view.View;
import android.view.Window;
import android.view.WindowInsets;

/** Keeps the screen clear of the bars, a cutout and the keyboard. Before Android 11, the system does that. */
@TargetApi(30)
final class EdgeToEdge implements View.OnApplyWindowInsetsListener {
    static void apply(Window window, View screen) {
        window.setDecorFitsSystemWindows(false); // From Android 15 there is no choice.
        screen.setOnApplyWindowInsetsListener(new EdgeToEdge());
    }

    @Override
    public WindowInsets onApplyWindowInsets(View screen, WindowInsets insets) {
        int kinds = WindowInsets.Type.systemBars() | WindowInsets.Type.displayCutout() | WindowInsets.Type.ime();
        Insets covered = insets.getInsets(kinds);
        screen.setPadding(covered.left, covered.top, covered.right, covered.bottom);
        return WindowInsets.CONSUMED;
    }
}
